import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forkctl.errors import InputError
from forkctl.measure.plan import matrix
from tests.real import ROOT

PAD, GRAPHS, PIN = "LLAMA_KV_PAD_MIN", "GGML_CUDA_DISABLE_GRAPHS", "LLAMA_PIN_HOT_THREAD"
seeded = settings(
    derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def load(tmp_path):
    def load_(text, **overrides):
        file = tmp_path / "m.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return matrix.load(file, overrides, on_gpu=False)

    return load_


@pytest.mark.parametrize("file", sorted((ROOT / "matrices").glob("*.yaml")), ids=lambda file: file.stem)
def test_the_bundled_matrices_read_back_from_their_resolved_form(load, file):
    loaded = matrix.load(file, {}, on_gpu=True)
    assert loaded.description
    assert load(yaml.safe_dump(loaded.resolved(), sort_keys=False)).resolved() == loaded.resolved()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("010", [10]),
        ("1e3", [1000]),
        ("4k", [4096]),
        ("1.5K", [1536]),
        ("4_096", [4096]),
        ("'512'", [512]),
        ("256, 4096", [256, 4096]),
        ("256,4096", [256, 4096]),
        ("[256, '4k']", [256, 4096]),
    ],
)
def test_numbers_as_people_type_them(load, typed, meant):
    loaded = load(f"depth: {typed}\nenv:\n  {PAD}: {typed}\n  GGML_OP_OFFLOAD_MIN_BATCH: {typed}\n")
    assert loaded.depth == meant
    assert loaded.env[PAD] == loaded.env["GGML_OP_OFFLOAD_MIN_BATCH"] == [str(number) for number in meant]


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("GGML_CUDA_GRAPH_OPT", "[on, off, Yes, no, True]", ["1", "0", "1", "0", "1"]),
        (PIN, "[off, no, on, auto, 4-5]", ["off", "off", "auto", "auto", "4-5"]),
        (PIN, "0,2", ["0,2"]),
        ("OMP_PROC_BIND", "True", ["true"]),
        ("CUDA_VISIBLE_DEVICES", "0,1", ["0,1"]),
        ("MY_VERSION", "1.10", ["1.10"]),
        (GRAPHS, "null, 1", [None, "1"]),
        (GRAPHS, "[~, 1]", [None, "1"]),
    ],
)
def test_a_variable_gets_what_the_writer_meant(load, name, typed, meant):
    assert load(f"env:\n  {name}: {typed}\n").env[name] == meant


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    loaded = load("model: ~/mödel s/a.gguf\r\ngraphs: [on, off]\r\n".encode(encoding))
    assert (loaded.model, loaded.env) == (["~/mödel s/a.gguf"], {GRAPHS: [None, "1"]})


def test_args_are_split_as_a_shell_would(load):
    assert load("""args: ["", "-t 2 --grammar 'a, b; $(c)'", [-t, 4]]""").args == [
        (),
        ("-t", "2", "--grammar", "a, b; $(c)"),
        ("-t", "4"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth: 0\ngenerat: 5\n", r"m.yaml:2: unknown key `generat`.\nDid you mean `generate`"),
        ("depth: 0\n\ndepth: 1\n", r"m.yaml:3: `depth` is already set on line 1"),
        ("exclude:\n  - buil: cpu\n", r"m.yaml:2: unknown key `exclude.buil`.\nDid you mean `build`"),
        ("exclude:\n  - build: cuda\n", r"m.yaml:2: this exclusion matches no cell"),
        ("depth: 1,024\n", "without separators"),
        ("depth: -1\n", "not a whole number"),
        ("depth:\n", "a value is missing"),
        ("generate: 1\n", "not between 2 and"),
        ("driver: sever\n", "Did you mean `server`"),
        ("model: [synth: tiny]\n", "write `synth:tiny` without a space"),
        ("args: [-t, 4]\n", "`4` is not a flag"),
        ("args: -p 'a\n", "No closing quotation"),
        ("env: [A=1]\n", "expected indented `name: value` lines"),
        ("env:\n  HF_TOKEN: abc\n", "looks like a secret"),
        (f"graphs: on\nenv:\n  {GRAPHS}: 1\n", "the same axis"),
        ("rounds: many\n", "rounds: `many` is not a whole number"),
        ("depth:0\n", "Put a space after each colon"),
        ("env:\n\tA: 1\n", r"m.yaml:2: not valid YAML"),
        ("format: 2\n", "Upgrade forkctl"),
        ("# nothing\n", "is empty"),
        ("%YAML 1.3\n---\ndepth: 0\n", "not valid YAML"),
        ('model: "C:\\UFFFFFFFF"\n', "not valid YAML"),
        ("depth: 0\nrounds:\xa02\n", "no-break spaces"),
        ("description: é\n".encode("latin-1"), "not UTF-8"),
        ("# " + "x" * 1_000_000, "over 1 MB"),
        ("depth: " + "[" * 3000, "nested too deeply"),
        ("a: &a [*a]\n", "fewer aliases"),
        (
            "k0: &k0 [1, 1]\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 9}]\n" for i in range(12)),
            "fewer aliases",
        ),
        ("env:\n" + "".join(f"  V{i}: [1, 2]\n" for i in range(40)), "the limit is 10,000"),
        ("env:\n" + "".join(f" V{i}: [1,2]\n" for i in range(15_000)), r"over 10\^15 cells"),
        ("one_at_a_time: on\nenv:\n" + "".join(f" V{i}: [1,2]\n" for i in range(999)), "axes and exclusions"),
        (f"env:\n  A: [&a {'x' * 50_000}{', *a' * 300}]\n", "10 MB of text"),
        (f"a: &a {{{'k' * 1000}: 1}}\nb: [{'*a, ' * 11_000}]\n", "10 MB of text"),
        (f"args: -p {'x' * 200_000}\n", "the limit is 100,000"),
        (f"args: -p {'x' * 60_000}\ndepth: {list(range(1000))}\n", "50 MB of settings"),
        (f"seed: {'9' * 5000}\n", "is too large"),
        (f"timeout: {'9' * 400}h\n", "is not a time"),
        ('env:\n  A: "\\ud83d"\n', "is not UTF-8"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_the_command_line_replaces_keys_and_single_variables(load):
    loaded = load(f"depth: [0, 8]\ngraphs: [on, off]\nenv:\n  {PAD}: 256\n", depth=["4k"], env={PAD: ["512"]})
    assert (loaded.depth, loaded.env) == ([4096], {PAD: ["512"], GRAPHS: [None, "1"]})


@seeded
@given(
    depths=st.lists(st.integers(0, 99_999), min_size=1, max_size=4),
    values=st.lists(st.none() | st.text("abc-/ é'\"#:", min_size=1), min_size=1, max_size=4),
    spell=st.sampled_from(["{}", "'{}'", "0{}", "{:_}"]),
)
def test_cells_are_the_product_of_the_axes(load, depths, values, spell):
    text = f"depth: [{', '.join(map(spell.format, depths))}]\n" + yaml.safe_dump({"env": {"NOTE": values}})
    cells = [(cell.depth, cell.env["NOTE"]) for cell, _ in load(text).combinations()]
    assert cells == [(depth, value) for depth in depths for value in values]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
keys = st.sampled_from([*matrix.Matrix.model_fields, "format", PAD])


@settings(seeded, max_examples=200)
@given(
    st.dictionaries(
        keys,
        st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=4),
        max_size=2,
    )
)
def test_any_yaml_is_a_matrix_or_a_message(load, content):
    try:
        loaded = load(yaml.safe_dump(content))
    except InputError as error:
        assert "m.yaml" in error.message
    else:
        assert len(list(loaded.combinations())) == loaded.size


def test_one_at_a_time_changes_one_compared_value_in_every_workload(load):
    loaded = load("depth: [0, 9]\nbuild: [a, b]\nenv: {X: [1, 2, 3]}\nargs: ['', -v]\none_at_a_time: yes")
    cells = [(s.depth, s.build, s.env["X"], s.args) for s, _ in loaded.combinations()]
    each = [("a", "1", ()), ("b", "1", ()), ("a", "2", ()), ("a", "3", ()), ("a", "1", ("-v",))]
    assert cells == [(depth, *cell) for depth in (0, 9) for cell in each] and loaded.size == 10


def test_one_at_a_time_takes_more_switches_than_their_product_could(load):
    switches = {f"X{number}": [None, "0"] for number in range(40)}
    assert len(list(load("rounds: 1", env=switches, one_at_a_time=True).combinations())) == 41


@pytest.mark.parametrize("block", ["-t 1 \\\n    -ub 128", "-t 1  # one core\n  # -ctk q8_0\n  -ub 128"])
def test_flags_pasted_from_a_script(load, block):
    assert load(f"args: |\n  {block}\n").args == [("-t", "1", "-ub", "128")]
