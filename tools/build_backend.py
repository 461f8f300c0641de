"""Builds the Python package, for pip and for scripts/wheel. Usage: FOLDER [MATURIN_OPTION...]

maturin does the work. This says what is missing before it starts, and adds the notices.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import maturin
from elftools.elf.elffile import ELFFile
from notices import ROOT, llvm_prefix, notices

build_editable, build_sdist = maturin.build_editable, maturin.build_sdist
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

LLVM_REMEDY = """On Debian, install llvm-22-dev libpolly-22-dev libzstd-dev zlib1g-dev.
  With conda, install llvmdev=22 zstd-static zlib libffi libxml2-devel,
  and set LLVM_SYS_221_PREFIX to its prefix."""
# In ELF, the high half of a symbol's fifth byte.
BINDING_OFFSET, WEAK = 4, 0x20


def ask(*command: str | Path) -> str | None:
    """A command's output, if it exists and succeeds."""
    if not shutil.which(command[0]):
        return None
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if result.returncode else result.stdout.strip()


def missing() -> Iterator[str]:
    if ask("cargo", "--version") is None:
        yield "Rust, which https://rustup.rs installs."
    has_compiler = ask("c++", "--version") is not None
    if not has_compiler:
        yield "A C++ compiler, such as g++."
    prefix = llvm_prefix()
    names = [Path(prefix / "bin" if prefix else "", f"llvm-config{it}") for it in ("-22", "")]
    llvm = next((it for it in names if (ask(it, "--version") or "").startswith("22.")), None)
    if llvm is None:
        place = f"in {prefix / 'bin'}" if prefix else "on the PATH"
        yield f"LLVM 22: there is no llvm-config of that version {place}.\n  {LLVM_REMEDY}"
    elif ask(llvm, "--link-static", "--libfiles") is None:
        yield f"Some of the static libraries of LLVM 22.\n  {LLVM_REMEDY}"
    elif has_compiler:
        link = ["c++", "-shared", "-o", os.devnull, f"-L{ask(llvm, '--libdir')}"]
        needed = ["-lffi", *(ask(llvm, "--link-static", "--system-libs") or "").split()]
        if absent := [library for library in needed if ask(*link, library) is None]:
            yield f"Libraries that LLVM needs: {' '.join(absent)}.\n  {LLVM_REMEDY}"


def weaken_python_symbols(library: Path) -> None:
    """Lets a program that has no Python load the library, as the provider for ONNX Runtime.

    A weak symbol may stay undefined. No linker option makes just some of them weak.
    """
    with library.open("r+b") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        for index, symbol in enumerate(list(table.iter_symbols())):
            if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name.startswith(("Py", "_Py")):
                file.seek(table["sh_offset"] + index * table["sh_entsize"] + BINDING_OFFSET)
                kind = file.read(1)[0] & 0x0F
                file.seek(-1, os.SEEK_CUR)
                file.write(bytes([WEAK | kind]))


def build(folder: Path, options: Sequence[str]) -> str:
    """Writes the wheel into `folder`, and gives its name."""
    if problems := [f"\n- {problem}" for problem in missing()]:
        sys.exit(f"kernym cannot be built here. These are missing:{''.join(problems)}")
    # pyproject.toml takes every LICENSE-* file into the wheel.
    third_party = ROOT / "LICENSE-THIRD-PARTY"
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command: str | Path) -> None:
            if status := subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
                sys.exit(status)

        try:
            third_party.write_text(notices("kernym-python"))
            run("maturin", "build", *options, "--compression-method=stored", "--out", scratch)
        finally:
            third_party.unlink(missing_ok=True)
        (wheel,) = Path(scratch).glob("*.whl")
        run(sys.executable, "-m", "wheel", "unpack", wheel, "--dest", scratch)
        (library,) = Path(scratch).glob("*/kernym/_native*.so")
        weaken_python_symbols(library)
        folder.mkdir(parents=True, exist_ok=True)
        run(sys.executable, "-m", "wheel", "pack", library.parent.parent, "--dest-dir", folder)
    return wheel.name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """pip's hook. The wheel is for this machine, so it uses the system's own libraries."""
    options = ["--release", "--compatibility=linux", "--auditwheel=skip"]
    return build(Path(wheel_directory).absolute(), options)


if __name__ == "__main__":
    print(Path(sys.argv[1], build(Path(sys.argv[1]).absolute(), sys.argv[2:])))
