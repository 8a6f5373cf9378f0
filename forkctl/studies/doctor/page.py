"""What `doctor` says, and the block to share. That block holds no path, host name, model name or free text."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forkctl import __version__
from forkctl.builds.binaries import Build
from forkctl.measure import arguments
from forkctl.report.document import Block, Bullets, Heading, Lead, Paragraph, Table
from forkctl.report.writers import data, markdown, text
from forkctl.runs.record import FastPath
from forkctl.stats import words
from forkctl.stats.quality import show_kl
from forkctl.studies.doctor.exam import Result, Timing, forks_cells

# The first whose pattern is in the reason that the server logs.
_REMEDIES = {
    r"flash attention": "Give `-fa on`.",
    r"cache in f16": "Give such types to -ctk and -ctv.",
    r"cache of this type": "Keep the cache in f16.",
    r"only one cache": "Nothing is lost: it matters only with `-np N`.",
    r"(\w+=1) tries": r"Run `doctor` with \1 to see.",
    r"^(\w+)=\w+$": r"Unset \1.",
    r"^(.*) is set$": r"Go without \1.",
    r"(\w+) must not be 0": r"Unset \1, on such a GPU.",
    r"(\w+) unset": r"Unset \1, and keep the whole model on one GPU.",
    r"build has (\w+)": r"Build without \1.",
    r"build with CUDA": "Point CUDA_HOME at a later toolkit, or use a release.",
    r"draft model": "Give `--spec-type none`, if the drafts gain less.",
    r"needs [a-z]+-[a-z]+$": "Turn that on first.",
    r"each state on one GPU": "Turn that on first, and keep the whole model on one GPU.",
    r"memory is free|no memory": "Give a smaller -c, or fewer slots.",
    r"Ampere|no GPU|no CUDA": "Use a CUDA build, on an NVIDIA GPU from Ampere on.",
    r"all layers|several GPUs|leaves the GPU|experts are|not on the GPU": "Keep the whole model on one GPU.",
    r"type|matrices in|experts in": "If its types are the cause, take a quantisation such as Q4_K_M or Q8_0.",
}
_PLAIN_VALUE = re.compile(
    r"[-\d.,]+|on|off|auto|all|none|layer|row|tensor|b?f\d+|i?q\d\w*|(draft|ngram)-[a-z\d,-]+"
)


@dataclass(frozen=True)
class Page:
    result: Result
    build: Build
    flags: Sequence[str]
    variables: Mapping[str, str]
    cure: Mapping[str, str]

    @property
    def fast_paths(self) -> tuple[FastPath, ...]:
        return forks_cells(self.result.summary)[0].fast_paths

    @property
    def conclusion(self) -> str:
        result, cure = self.result, " ".join(f"{name}={value}" for name, value in self.cure.items())
        if result.fault or result.slow:
            what = f"wrong here: {result.fault}" if result.fault else f"slower here {self._at(result.slow)}"
            in_the_way = [name for name in self.cure if name in os.environ]
            when = f"once you unset {words.listed(in_the_way)}" if in_the_way else "from now on"
            return f"The fork is {what}. {cure} cures that, and `forkctl serve` uses it {when}."
        right = "is right here" if result.quality and result.quality.verdict else "could not be scored here"
        if faster := [timing for timing in result.timings if timing.looks_faster]:
            if all(timing.versus.verdict == "faster" for timing in faster):
                return f"The fork {right}, and is faster {self._at(faster)}."
            rounds = words.count(len(faster[0].versus.pairs), "round")
            return f"The fork {right}, and in {rounds} it was faster {self._at(faster)}."
        return f"The fork {right}, and was not shown to be faster or slower."

    def render(self, format: str) -> str:
        if format == "json":
            return data.write_json(self._as_json())
        if format == "md":
            return self._shared()
        share = "To tell us how the fork does on your card, paste this into a new issue. It holds nothing private."
        return f"{text.write([*self._findings(), Paragraph(share)])}\n{self._shared()}"

    def _shared(self) -> str:
        return markdown.write([Heading("forkctl doctor"), Bullets(self._facts()), *self._findings()])

    def _findings(self) -> list[Block]:
        paths = [
            [
                path.name,
                "on" if path.on else "off",
                f"{words.capital(path.reason)}. {remedy(path)}" if path.reason else "",
            ]
            for path in self.fast_paths
        ]
        speeds = [
            [
                t.work.name,
                f"{t.upstream:.1f}",
                f"{t.fork:.1f}",
                words.change(t.versus.ratio),
                words.interval(t.versus),
                t.versus.verdict,
            ]
            for t in self.result.timings
        ]
        header = ["Tokens a second", "upstream", "fork", "change", "95% interval", "verdict"]
        return [
            Table(["Fast path", "is", "why not"], paths, ends_in_prose=True)
            if paths
            else Paragraph("The server named no fast path."),
            *([Table(header, speeds)] if speeds else []),
            Paragraph(self._quality()),
            Lead(self.conclusion),
        ]

    def _quality(self) -> str:
        quality = self.result.quality
        if not quality or not quality.verdict:
            return "Its probabilities could not be compared with those of upstream's kernels."
        return (
            f"Against upstream's kernels, its probabilities over {quality.found.context:,} tokens of context are "
            f"{quality.verdict}: the KL divergence is {show_kl(quality.worst.kl)}, "
            f"and rounding explains up to {show_kl(quality.limit)}."
        )

    def _facts(self) -> list[str]:
        manifest, record = self.result.summary.manifest, self.build.record
        machine, (model,) = manifest.machine, manifest.models.values()
        cards = [f"{g.name} ({words.size(g.memory_bytes)}, capability {g.capability})" for g in machine.gpus]
        made = [record.version, *self.build.architectures] if record else ["made elsewhere"]
        made += [f"CUDA {self.build.cuda_version}"] if self.build.cuda_version else []
        flags = [
            word if (arguments.is_flag(word) and "=" not in word) or _PLAIN_VALUE.fullmatch(word) else "..."
            for word in self.flags
        ]
        flags += [f"{name}={v if _PLAIN_VALUE.fullmatch(v) else '...'}" for name, v in self.variables.items()]
        weights = "random weights" if model.synthetic else "real weights"
        return [
            f"GPU: {', '.join([*cards, f'driver {machine.driver}']) if cards else 'none'}",
            f"CPU: {machine.cpu} ({words.count(machine.cpus, 'CPU')}, {words.size(machine.memory_bytes)})",
            f"Build: {', '.join(made)}; forkctl {__version__}",
            f"Model: {model.description}, {model.parameters / 1e9:.3g}B, {words.size(model.size_bytes)}, {weights}",
            f"Flags: {' '.join(flags) or 'none'}",
        ]

    def _as_json(self) -> dict[str, Any]:
        result = self.result
        return {
            "conclusion": self.conclusion,
            "fault": result.fault,
            "cure": dict(self.cure),
            "fast_paths": [path.model_dump() | {"remedy": remedy(path) or None} for path in self.fast_paths],
            "quality": result.quality.as_json() if result.quality else None,
            "metrics": [
                {"name": t.work.name, "metric": t.work.metric, "concurrency": t.work.streams}
                | {"upstream": t.upstream, "fork": t.fork}
                | {name: getattr(t.versus, name) for name in ("ratio", "low", "high", "verdict")}
                for t in result.timings
            ],
            "markdown": self._shared(),
        }

    @staticmethod
    def _at(timings: Sequence[Timing]) -> str:
        return "for " + words.listed([f"{t.work.name} ({words.change(t.versus.ratio)})" for t in timings])


def remedy(path: FastPath) -> str:
    if not path.reason:
        return ""
    found = (
        match.expand(fix) for cause, fix in _REMEDIES.items() if (match := re.search(cause, path.reason))
    )
    return next(found, "No flag changes that.")
