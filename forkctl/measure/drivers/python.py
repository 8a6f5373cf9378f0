"""llama-cpp-python on the build's own library, in a child process."""

import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from forkctl.builds.profiles import is_on
from forkctl.fork import PypiPin
from forkctl.measure import arguments
from forkctl.measure.child import CellError, Child
from forkctl.measure.drivers import Problem, _common, _python_child
from forkctl.measure.job import Job
from forkctl.release import wheel
from forkctl.runs.record import Clock, Sample, Stream

PROGRAM = "libllama"
OWN_FLAGS = _common.MODEL_FLAGS
CLOCK: Clock = "program"


def unsupported(job: Job) -> str | None:
    made = job.target.recipe or job.target.build.record
    for flag in arguments.flags(job.settings.args):
        if flag not in _python_child.FLAGS:
            return f"The python driver has no flag {flag}; it takes {', '.join(_python_child.FLAGS)}."
    if made and is_on(made.options.get("GGML_BACKEND_DL")):
        return f"Python cannot find the back ends of {job.settings.build}, which has GGML_BACKEND_DL."
    if not job.target.recipe and not job.target.build.libraries("libllama.so"):
        return f"{job.settings.build} has no libllama.so."
    needed = ["diskcache", "jinja2", *([] if _pin(job) else ["llama_cpp"])]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        what = (
            "the llama-cpp-python that matches this build"
            if "llama_cpp" in missing
            else "forkctl's `python` extra"
        )
        return f"The python driver needs {', '.join(missing)}: install {what}."
    return _common.single_stream_only(job)


def check(jobs: Sequence[Job]) -> Iterator[Problem]:
    return _common.unservable(jobs)


def command(job: Job) -> list[str]:
    s, build = job.settings, job.target.build
    pin = _pin(job)
    libraries = build.libraries("libllama.so")
    request = {
        "bindings": str(wheel.bindings(pin)) if pin else None,
        "library_dir": str(libraries[0].parent if libraries else build.bin_dir),
        "model": str(job.model),
        "context": job.context,
        "gpu": job.target.backend != "cpu",
        "seed": job.seed % (1 << 31),
        **{key: getattr(s, key) for key in ("depth", "prompt", "generate")},
    }
    return [sys.executable, "-P", _python_child.__file__, json.dumps(request), *s.args]


def usage(job: Job) -> str:
    return f"LLAMA_CPP_LIB_PATH={shlex.quote(str(job.target.build.bin_dir))} {job.in_shell(['python', 'PROGRAM.py'])}"


def session(job: Job, log_file: Path) -> AbstractContextManager[Child]:
    pin = _pin(job)
    return job.start(command(job), log_file, [wheel.bindings(pin)] if pin else [])


def measure(job: Job, child: Child) -> Sample:
    child.wait()
    found = re.search(rf"^{_python_child.MARK}(.*)$", child.log, re.MULTILINE)
    if not found:
        raise CellError("it printed no result")
    result = json.loads(found[1])
    own = job.target.build.libraries("lib*")
    for library in result["libraries"] or ["no libllama that can be seen"]:
        if Path(library) not in own:
            raise CellError(f"llama-cpp-python loaded {library}, not the build's own library")
    if job.expects_gpu and not re.search(r"CUDA\d\w* (model )?buffer size", child.log):
        raise CellError("this CUDA build did not put the model on a GPU")
    times = np.array(result["times_us"])
    if len(times) != job.settings.generate:
        raise CellError(f"it generated {len(times)} of {job.settings.generate} tokens")
    return Sample.of(
        {
            "generation": 1e6 * (len(times) - 1) / float(times[-1] - times[0]),
            "prompt": result["prompt_rate"],
            "ttft": times[0] / 1000,
            "request": times[-1] / 1e6,
            "load_time": result["load_time"],
            "peak_ram": child.peak_ram,
        },
        clock=CLOCK,
        backend=_common.backend_in(child.log),
        streams=(
            Stream(start=max(job.settings.depth, 1), counts=np.arange(1, len(times) + 1), times_us=times),
        ),
        pad=job.pad(PROGRAM, child.log),
    )


def _pin(job: Job) -> PypiPin | None:
    made = job.target.recipe or job.target.build.record
    return made.pypi if made else None
