"""Text of any length to put before a real prompt, as retrieved documents are in real use."""

import random

_PEOPLE = [
    "Amara",
    "Bruno",
    "Chen",
    "Dalia",
    "Emeka",
    "Farid",
    "Greta",
    "Hiro",
    "Ines",
    "Jonas",
    "Kavya",
    "Luca",
    "Mira",
    "Noor",
    "Oskar",
    "Priya",
]
_PLACES = [
    "harbour",
    "north depot",
    "old mill",
    "east yard",
    "glassworks",
    "rail terminal",
    "cold store",
    "river quay",
    "market hall",
]
_GOODS = [
    "lamps",
    "copper wire",
    "olive oil",
    "roof tiles",
    "seed potatoes",
    "printer paper",
    "wool",
    "bicycle tyres",
    "tea",
    "paint",
]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
_CAUSES = [
    "heavy rain",
    "a broken crane",
    "missing papers",
    "the road works",
    "a power cut",
    "an early frost",
    "the audit",
]
_SENTENCES = (
    "On {day}, {person} sent {number} crates of {goods} to the {place}.",
    "The {place} asked for more {goods}, but {cause} held up the order.",
    "{person} counted the {goods} and found {number} boxes too few.",
    "Because of {cause}, nothing left the {place} before {day}.",
    "A buyer at the {place} offered {number} for the rest of the {goods}.",
    "{person} will visit the {place} next {day} to talk about {cause}.",
    "Prices for {goods} rose after {cause}, as {person} had expected.",
    "The driver reached the {place} {number} minutes late and blamed {cause}.",
    "Nobody told {person} that the {goods} had been moved.",
    "By {day} the {place} had room for {number} more pallets.",
)


def notes(words: int, seed: str) -> str:
    """Seeded notes of a trading firm. They are grammatical, since a model that has read nonsense answers in kind."""
    draw = random.Random(seed)
    found: list[str] = []
    while len(found) < words:
        choices = {"person": _PEOPLE, "place": _PLACES, "goods": _GOODS, "day": _DAYS, "cause": _CAUSES}
        values = {name: draw.choice(options) for name, options in choices.items()}
        found += draw.choice(_SENTENCES).format(number=draw.randint(2, 480), **values).split()
    return " ".join(found[:words])
