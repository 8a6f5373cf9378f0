"""Invented measurements, printed as llama-bench and ik_llama.cpp's print them."""

import json
import statistics

DEFAULTS = {
    "n_threads": 16,
    "n_ubatch": 512,
    "type_k": "f16",
    "flash_attn": 0,
    "tensor_buft_overrides": "none",
}
COLUMNS = {"n_threads": "threads", "flash_attn": "fa", "tensor_buft_overrides": "ot"}


def model(label="llama 8B Q4_K - Medium", file="a.gguf", size=4_912_898_304, parameters=8_030_261_248):
    return {
        "model_filename": f"/models/{file}",
        "model_type": label,
        "model_size": size,
        "model_n_params": parameters,
    }


def result(speed=100, prompt=0, generate=128, depth=0, ik=False, **fields):
    times = [round((prompt + generate) * 1e9 / speed)] * 3
    if ik:
        label = f"pp{prompt}" if prompt else f"tg{generate}@pp{depth}" if depth else f"tg{generate}"
        fields = {"flash_attn": 1} | fields
        test = {"mla_attn": 3, "n_prompt": prompt or depth, "n_gen": generate, "test": label}
    else:
        test = {"backends": "CUDA", "n_prompt": prompt, "n_gen": generate, "n_depth": depth}
    return {
        "build_commit": "f5e6915c2+my-fork.1a2b3c4",
        "build_number": 0,
        "cpu_info": "Some CPU",
        "gpu_info": "Some GPU",
        **model(),
        **DEFAULTS,
        **fields,
        **test,
        "test_time": "2026-01-02T03:04:05Z",
        "avg_ns": round(statistics.mean(times)),
        "avg_ts": float(speed),
        "stddev_ts": 0.0,
        "samples_ns": times,
    }


def old_result(speed, prompt=0, generate=128):
    """As builds of early 2025 wrote it: no depth, true and false, and a deviation that overflowed."""
    row = result(speed, prompt, generate, build_commit="0a1b2c3d", build_number=4400, gpu_info="")
    row |= {"backends": "CPU", "model_filename": "a.gguf", "flash_attn": True, "stddev_ns": 4_000_000_000}
    row |= {"n_batch": 2048, "cpu_mask": "0x0", "cpu_strict": False, "poll": 50, "type_v": "f16"}
    row |= {"n_gpu_layers": 99, "split_mode": "layer", "main_gpu": 0, "no_kv_offload": False}
    row |= {"tensor_split": "0.00", "use_mmap": True, "embeddings": False, "samples_ts": [speed] * 3}
    return {name: value for name, value in row.items() if name not in ("n_depth", "tensor_buft_overrides")}


def as_json(rows):
    return json.dumps(rows, indent=2) + "\n"


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _flat(rows):
    return [{name: str(value) for name, value in row.items() if name != "samples_ns"} for row in rows]


def as_csv(rows):
    lines = [",".join(f'"{value}"' for value in row.values()) for row in _flat(rows)]
    return "\n".join([",".join(_flat(rows)[0]), *lines]) + "\n"


def as_sql(rows):
    """Upstream leaves a quote in a value as it is. ik_llama.cpp doubles it."""
    table, quote = ("test", "''") if "test" in rows[0] else ("llama_bench", "'")
    columns = ",\n".join(f"  {name} TEXT" for name in _flat(rows)[0])
    text = f"CREATE TABLE IF NOT EXISTS {table} (\n{columns}\n);\n\n"
    for row in _flat(rows):
        values = ", ".join("'" + value.replace("'", quote) + "'" for value in row.values())
        text += f"INSERT INTO {table} ({', '.join(row)}) VALUES ({values});\n"
    return text


def as_markdown(rows, defaults=None):
    defaults = defaults or DEFAULTS | {"flash_attn": int("mla_attn" in rows[0])}
    shown = [name for name, default in defaults.items() if any(row[name] != default for row in rows)]
    table = [["model", "size", "params", "backend", *(COLUMNS.get(n, n) for n in shown), "test", "t/s"]]
    table.append(["---"] * len(table[0]))
    for row in rows:
        test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        test = row.get("test") or (f"{test} @ d{row['n_depth']}" if row["n_depth"] else test)
        sizes = f"{row['model_size'] / 2**30:.2f} GiB", f"{row['model_n_params'] / 1e9:.2f} B"
        settings = (str(row[name]) for name in shown)
        table.append([row["model_type"], *sizes, "CUDA", *settings, test, f"{row['avg_ts']:.2f} ± 0.00"])
    lines = "".join(f"| {' | '.join(values)} |\n" for values in table)
    return f"{lines}\nbuild: {rows[0]['build_commit']} ({rows[0]['build_number']})\n"


WRITERS = [as_json, as_jsonl, as_csv, as_sql, as_markdown]
