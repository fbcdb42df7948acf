"""What importing mylib does when nothing is wrong, and which variables steer it."""

import os
import shutil
import sys
from pathlib import Path

import ninja
import pytest
import torch

import mylib
from mylib._build import builder, cache_location, isa, recipe, toolchain
from mylib._build.errors import NativeUnavailableError

UNTOUCHED = """
import os, torch
before = dict(os.environ)
import mylib
assert dict(os.environ) == before and not torch.cuda.is_initialized()
"""


def test_a_cold_import_builds_and_says_so(install):
    report = install.probe(UNTOUCHED, fresh=True)
    assert (report.answer, report.backend, report.reason) == (1, "native", None)
    assert "This happens once" in report.stderr
    assert "[1/1] built: tiny for cpu" in report.stderr
    assert "Warning" not in report.stderr
    assert install.entries() == [Path(report.library).parent]
    assert not list(install.temporary.iterdir())


def test_a_warm_import_only_loads(warm):
    """The cache was restored from another path with new times, as CI does it."""

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (warm.cache, *warm.cache.rglob("*"))}

    before = stamps()
    report = warm.probe(UNTOUCHED, fresh=True)
    assert (report.answer, report.stderr, warm.compilers()) == (1, "", [])
    assert not {"torch.utils.cpp_extension", "mylib._build.builder"} & set(report.modules)
    assert stamps() == before


def test_the_reference_backend_builds_nothing(install):
    report = install.probe(MYLIB_BACKEND="reference")
    assert (report.backend, report.sum, report.stderr) == ("reference", 3, "")
    assert not install.cache.exists()


def test_no_build_forbids_compiling(install):
    report = install.probe(MYLIB_NO_BUILD=1)
    assert (report.backend, report.sum) == ("reference", 3)
    assert "MYLIB_NO_BUILD" in report.reason
    assert not install.cache.exists()


@pytest.mark.parametrize("name", ["MYLIB_BACKEND", "MYLIB_ISA"])
def test_an_unknown_setting_is_refused(install, name):
    done = install.finish(install.start(**{name: "fastest"}))
    assert f"ValueError: {name} must be one of" in done.stderr


def test_a_changed_source_with_an_older_time_rebuilds(warm):
    warm.set_answer(2)
    os.utime(warm.source, (0, 0))
    assert warm.probe().answer == 2
    warm.set_answer(1)
    assert warm.probe().answer == 1
    assert (len(warm.entries()), len(warm.compilers())) == (2, 1)


def test_another_torch_gets_its_own_entry(warm):
    assert warm.probe("import torch; torch.__version__ = '9.9.9'").answer == 1
    assert (len(warm.entries()), len(warm.compilers())) == (2, 1)


@pytest.mark.skipif(isa.selected() == "portable", reason="this CPU has one instruction set")
def test_another_cpu_gets_its_own_entry(warm):
    assert warm.probe(MYLIB_ISA="portable").target == "portable"
    assert (len(warm.entries()), len(warm.compilers())) == (2, 1)


def test_a_header_is_part_of_the_key(install, monkeypatch):
    monkeypatch.setattr(recipe, "SOURCE_ROOT", install.source.parents[1])
    before = recipe.for_cpu("tiny").key
    (install.source.parent / "kernel.cu").write_text("// not for the CPU")
    assert recipe.for_cpu("tiny").key == before
    (recipe.SOURCE_ROOT / "common" / "base.h").write_text("// changed")
    assert recipe.for_cpu("tiny").key != before


def test_cache_folders_in_order(monkeypatch, tmp_path):
    names = ("MYLIB_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "HOME", "TMPDIR")
    for name in names:
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in names:
        assert cache_location.writable().is_relative_to(tmp_path / name)
        monkeypatch.setenv(name, "" if name != "HOME" else str(tmp_path / "missing"))
    (private,) = (tmp_path / "TMPDIR").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700


def test_pips_ninja_is_found_without_activation(install):
    trap = install.write_tool("ninja", "#!/bin/sh\nexit 1\n")
    others = [p for p in os.environ["PATH"].split(os.pathsep) if p != ninja.BIN_DIR]
    assert install.probe(PATH=os.pathsep.join([str(trap.parent), *others])).answer == 1


def test_a_compiler_of_two_words(install):
    launcher = install.write_tool("launcher", '#!/bin/sh\nexec "$@"\n')
    assert install.probe(CXX=f"{launcher} {install.compiler}").answer == 1
    assert len(install.compilers()) == 1


def test_msvc_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(NativeUnavailableError, match="MSVC is not supported"):
        toolchain.compiler()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's control groups")
@pytest.mark.parametrize(
    ("files", "most"), [({"memory.max": 4 << 30}, 3), ({"pids.max": 50, "pids.current": 10}, 5)]
)
def test_jobs_are_capped_by_limits(monkeypatch, tmp_path, files, most):
    for name, value in files.items():
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(toolchain, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert 1 <= toolchain.job_count() <= most
    monkeypatch.setenv("MAX_JOBS", "77")
    assert toolchain.job_count() == 77


def test_status_prints_a_table():
    status = mylib.status()
    assert (status.cpu.backend, status.cpu.target) == ("native", isa.selected())
    assert str(status).splitlines()[1].split()[:3] == ["cpu", "native", isa.selected()]
    assert "<td>native</td>" in status._repr_html_()
    with mylib.backend("reference"):
        assert mylib.status().cpu.backend == "reference"


def test_backend_nests_and_binds_the_backward_pass(monkeypatch):
    from mylib._core.operator import OPERATORS

    def refuse(*args):
        raise AssertionError("native ran")

    image = torch.ones(1, 2, 3, 3, requires_grad=True)
    for name in ("spatial_correlation", "spatial_correlation_backward"):
        monkeypatch.setattr(OPERATORS[name], "native", refuse)
    with mylib.backend("reference"):
        with mylib.backend("auto"), pytest.raises(AssertionError, match="native ran"):
            mylib.spatial_correlation_sample(image, image)
        output = mylib.spatial_correlation_sample(image, image)
    output.sum().backward()
    assert image.grad.unique().tolist() == [2]
    with pytest.raises(ValueError, match="'fast'"):
        mylib.backend("fast")


def test_a_zip_import_loads_a_warm_cache_and_fills_a_cold_one(warm):
    for answer in (1, 2):
        warm.set_answer(answer)
        archive = shutil.make_archive(warm.root / f"zipped{answer}", "zip", warm.site)
        report = warm.probe("import mylib; assert '.zip' in mylib.__file__\n", PYTHONPATH=archive)
        assert (report.answer, len(warm.compilers())) == (answer, answer - 1)


def test_the_error_of_the_native_backend_is_public():
    assert mylib.NativeUnavailableError is NativeUnavailableError


def test_a_library_that_does_not_load_names_the_missing_symbol(install):
    install.source.write_text('extern "C" int absent;\nint value = absent;\nint *use = &absent;\n')
    assert "undefined symbol: absent" in install.probe().reason


def test_without_numpys_private_table_torch_names_the_instruction_set(monkeypatch):
    monkeypatch.setattr(isa.importlib, "import_module", lambda name: object())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert set(isa.supported()) - {"avx_vnni"} == {"portable", "avx2"}


@pytest.mark.parametrize(("fault", "words"), [("pass", None), ("os.abort()", "status -6")])
def test_on_an_untested_platform_a_library_is_checked_once_in_another_process(
    install, fault, words
):
    check = f"import os\nopen('checks', 'a').write('x')\n{fault}\n"
    (install.site / "mylib" / "__main__.py").write_text(check)
    for _ in range(2):
        report = install.probe("import platform; platform.machine = lambda: 'other'")
        assert words in report.reason if words else report.answer == 1
        assert report.backend == ("reference" if words else "native")
    assert (install.root / "checks").read_text() == "x"


def test_nvcc_is_not_given_zig(monkeypatch):
    monkeypatch.setattr(toolchain, "compiler", lambda: ["/site/ziglang/zig", "c++"])
    for name in ("NVCC_CCBIN", "CC"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(NativeUnavailableError, match="nvcc does not take zig"):
        builder._require_host_compiler()
