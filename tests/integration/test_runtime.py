"""Compilation, its cache, signals and forks, each observed in a new process."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, forks and a pty")

KERNEL_MODULE = """
from hatmatrix.runtime.jit import kernel

@kernel()
def add_one(x):
    return x + 1

@kernel()
def add_two(x):
    return add_one(add_one(x))
"""
# The module is loaded under the package's name, because only its kernels print the message.
KERNEL_SCRIPT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("hatmatrix.example", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(module.add_two(1))
"""


def run_script(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    return subprocess.run(command, text=True, timeout=600, check=False, **options)


def run_kernel(directory, use_terminal=True):
    """Call a kernel in a new process, and return what it wrote to standard error."""
    reader, writer = os.openpty() if use_terminal else os.pipe()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")}
    result = run_script(KERNEL_SCRIPT, directory / "example.py", stderr=writer, env=environment)
    os.write(writer, b"\n")
    message = os.read(reader, 1 << 16).decode().strip()
    os.close(reader), os.close(writer)
    assert result.stdout == "3\n", message
    return message


def test_damaged_cache_is_rebuilt_and_only_compilation_prints_a_message(tmp_path):
    (tmp_path / "example.py").write_text(KERNEL_MODULE)
    assert run_kernel(tmp_path, use_terminal=False) == ""
    (index_path,), (data_path,) = (tmp_path.rglob(f"*.{suffix}") for suffix in ("nbi", "nbc"))
    for path, size in ((index_path, 0), (data_path, 100)):
        os.truncate(path, size)
        assert run_kernel(tmp_path).startswith("Compiling")
    assert run_kernel(tmp_path) == ""
    index_path.unlink()
    index_path.mkdir()  # neither readable nor writable as a file, even by root
    assert run_kernel(tmp_path).count("Compiling") == 1


def test_compile_command_reaches_every_kernel():
    result = run_script("""
        import gc, importlib, pathlib
        from hatmatrix.cli import main
        from hatmatrix.runtime.jit import Kernel
        main(["compile"])
        for path in pathlib.Path("src").rglob("*.py"):
            if "\\n@kernel(" in path.read_text():
                importlib.import_module(".".join(path.with_suffix("").parts[1:]))
        kernels = [value for value in gc.get_objects() if type(value) is Kernel]
        uncalled = [kernel for kernel in kernels if kernel._dispatcher is None]
        print([kernel.__name__ for kernel in uncalled if "uncached_dispatcher" not in vars(kernel)])
    """)
    assert result.stdout == "The kernels are compiled.\n[]\n", result.stderr


def test_small_ols_does_not_import_numba():
    result = run_script("""
        import sys, hatmatrix as hm
        from tests.model_registry import CALLS, fitted, table
        fits = [fitted(name, table()) for name in CALLS if name.startswith("ols")]
        for fit in [*fits, hm.ols("dist ~ ns(speed, df=3)", "examples/cars.csv")]:
            repr(fit), fit.observations(), fit.intervals()
        print("numba" in sys.modules)
    """)
    assert result.stdout == "False\n", result.stderr


def test_first_and_later_calls_give_the_same_bits():
    result = run_script("""
        from tests.model_registry import CALLS, fitted, table
        first = {name: fitted(name, table()).predict().tobytes() for name in CALLS}
        print([name for name in CALLS if fitted(name, table()).predict().tobytes() != first[name]])
    """)
    assert result.stdout == "[]\n", result.stderr


def test_sigterm_removes_a_partial_file_and_keeps_the_target(tmp_path):
    (target := tmp_path / "model.json").write_text("original")
    script = """
        import signal, sys
        from hatmatrix.runtime.atomic_write import open_atomic
        with open_atomic(sys.argv[1]) as stream:
            stream.write(b"partial")
            signal.raise_signal(signal.SIGTERM)
    """
    assert run_script(script, target).returncode == -signal.SIGTERM
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_sigterm_removes_spooled_input_only_in_the_process_that_owns_it(tmp_path):
    script = """
        import os, signal, hatmatrix as hm
        source = hm.read("-")
        if not os.fork():
            signal.raise_signal(signal.SIGTERM)
        os.wait()
        print(hm.ols("y ~ x", source).n, flush=True)
        signal.raise_signal(signal.SIGTERM)
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = run_script(script, input="x,y\n1,2\n2,3\n3,5\n", env=environment)
    assert (result.stdout, result.returncode) == ("3\n", -signal.SIGTERM), result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_atomic_write_preserves_the_sigterm_handler(tmp_path, handler):
    script = f"""
        import signal, sys
        from hatmatrix.runtime.atomic_write import open_atomic
        handler = {"print" if handler is print else f"signal.{handler.name}"}
        signal.signal(signal.SIGTERM, handler)
        with open_atomic(sys.argv[1]):
            pass
        print(signal.getsignal(signal.SIGTERM) is handler)
    """
    assert run_script(script, tmp_path / "output").stdout == "True\n"


def test_first_import_in_a_forked_worker_asks_for_spawn():
    result = run_script("""
        import multiprocessing, polars as pl
        frame = pl.DataFrame({"g": list("ab") * 1000, "y": range(2000)}).sort("g")

        def fit_models():
            import hatmatrix as hm
            print(hm.ols("y ~ g", frame).n, flush=True)
            hm.ols("y ~ g", frame.lazy())

        worker = multiprocessing.get_context("fork").Process(target=fit_models, daemon=True)
        worker.start()
        worker.join(30)
    """)
    assert result.stdout == "2000\n"
    assert 'get_context("spawn")' in result.stderr
