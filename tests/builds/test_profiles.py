import pytest

from forkctl.builds.profiles import load_profile, profile_files
from forkctl.errors import InputError
from forkctl.fork import Fork
from tests.real import ROOT


def test_profiles_extend_one_another(make_fork):
    fork = make_fork(
        some="extends: cpu\npatches: word\ncmake:\n  -DGGML_VULKAN: yes\n  LIST: [a, b]\n  LEVEL: 010\n",
        all="extends: some\npatches: all\ncmake:\n  LIST: null\n",
    )
    some, everything = load_profile(fork, "some"), load_profile(fork, "all")
    assert some.cmake == {"GGML_NATIVE": "off", "GGML_VULKAN": "yes", "LIST": "a;b", "LEVEL": "010"}
    assert (some.patches, some.targets) == (("word",), ("llama-server",))
    assert everything.patches is None and "LIST" not in everything.cmake
    assert load_profile(fork, "all:stock").patches == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: bad\n", "in a circle: bad -> bad"),
        ("extends: cpv\n", r"bad.yaml:1: .*\nDid you mean `cpu`"),
        ("\ncmak: {}\n", r"bad.yaml:2: .*\nDid you mean `cmake`"),
        ("targets: --help\n", "list CMake targets"),
        ("cmake:\n  A B: 1\n", "not the name of a CMake option"),
    ],
)
def test_mistakes_are_named(make_fork, text, message):
    with pytest.raises(InputError, match=message):
        load_profile(make_fork(bad=text), "bad")


def test_the_bundled_release_is_portable_and_ships_in_the_wheel():
    fork = Fork.load(ROOT)
    release = load_profile(fork, "release")
    assert (
        release.cmake.items()
        >= {"GGML_NATIVE": "OFF", "GGML_CPU_ALL_VARIANTS": "ON", "GGML_CUDA": "ON"}.items()
    )
    assert all(
        f'"builds/{file.name}"' in (ROOT / "pyproject.toml").read_text()
        for file in profile_files(fork).values()
    )
