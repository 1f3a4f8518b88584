"""Finds NVIDIA's libraries, and makes the loader take exactly those."""

import mmap
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kit.job import Failed

# The newest first.
CUDA_MAJORS = (13, 12)
DRIVER_FILE = "libcuda.so.1"
# Under site-packages/nvidia. CUDA 13's wheels share one folder, and CUDA 12's have one each.
WHEEL_FOLDERS = ("cu13/lib", "cublas/lib", "cuda_nvrtc/lib", "nccl/lib")
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
SYSTEM_FOLDERS = (
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/lib/wsl/lib",
    "/run/opengl-driver/lib",
)


@dataclass(frozen=True)
class Libraries:
    driver: Path
    nvrtc: Path
    cublas: Path
    # Only experts on several GPUs need it.
    nccl: Path | None

    def link(self, folder: Path) -> list[Path]:
        """Fills `folder` with links, and returns the folders to put first on LD_LIBRARY_PATH.

        Inferrum tries a name without a version first, wherever on the path that is, and knows NCCL
        by no other. NVRTC opens its builtins by name, so its own folder must be on the path too.
        """
        links = {
            DRIVER_FILE: self.driver,
            "libcuda.so": self.driver,
            "libnvrtc.so": self.nvrtc,
            "libcublas.so": self.cublas,
            "libcublasLt.so": self.cublas.with_name(self.cublas.name.replace("blas", "blasLt")),
            "libnccl.so": self.nccl,
            **{file.name: file for file in self.cublas.parent.glob("libcublasLt.so.*")},
        }
        folder.mkdir()
        for name, target in links.items():
            if target and target.exists():
                (folder / name).symlink_to(target)
        return without_stubs([folder, self.nvrtc.parent, self.driver.parent])

    def link_driver(self, folder: Path) -> Path:
        """Fills `folder` with the driver alone, for a program that has libraries of its own."""
        folder.mkdir()
        for pattern in ("libcuda.so*", "libnvidia-*.so*"):
            for file in self.driver.parent.glob(pattern):
                (folder / file.name).symlink_to(file)
        return folder


def without_stubs(folders: Iterable[Path]) -> list[Path]:
    """Each folder once. A toolkit's stubs have the names of the libraries, and do nothing."""
    return [folder for folder in dict.fromkeys(folders) if not is_stub(folder)]


def is_stub(path: Path) -> bool:
    return "stubs" in Path(os.path.realpath(path)).parts


def loader_path(environment: Mapping[str, str]) -> list[Path]:
    entries = environment.get("LD_LIBRARY_PATH", "").split(":")
    return without_stubs(Path(entry).absolute() for entry in entries if entry)


def toolkits(environment: Mapping[str, str]) -> list[Path]:
    named = [Path(environment[name]) for name in TOOLKIT_VARIABLES if environment.get(name)]
    versioned = sorted(Path("/usr/local").glob("cuda-*"), reverse=True)
    return [*named, Path("/usr/local/cuda"), *versioned, Path("/opt/cuda")]


def search_path(
    environment: Mapping[str, str], python_path: Sequence[str], ldconfig: str
) -> list[Path]:
    """The folders to look in, the most wanted first. `ldconfig` is what `ldconfig -p` prints."""
    wheels = [Path(site, "nvidia", folder) for site in python_path for folder in WHEEL_FOLDERS]
    toolkit = [root / name for root in toolkits(environment) for name in ("lib64", "lib")]
    cached = re.findall(r"lib(?:cuda|nvrtc|cublas|nccl)\.so\S* \(.*64.*\) => (.+)", ldconfig)
    system = [*(Path(file).parent for file in cached), *map(Path, SYSTEM_FOLDERS)]
    folders = without_stubs([*loader_path(environment), *wheels, *toolkit, *system])
    return [folder.absolute() for folder in folders if os.path.isdir(folder)]


def find_all(name: str, folders: Sequence[Path]) -> list[Path]:
    files = (folder / name for folder in folders)
    return [file for file in files if os.path.isfile(file) and not is_stub(file)]


def find_driver(folders: Sequence[Path]) -> Path:
    for file in find_all(DRIVER_FILE, folders):
        return file
    raise Failed(
        f"there is no NVIDIA driver ({DRIVER_FILE}) in {join(folders)}; put its folder on "
        "LD_LIBRARY_PATH, or use --rehearse on a host without a GPU"
    )


def choose(folders: Sequence[Path], driver: Path, driver_major: int) -> Libraries:
    """The libraries of the newest major version of CUDA that is complete and suits the driver."""
    majors = [major for major in CUDA_MAJORS if major <= driver_major]
    for major in majors:
        nvrtc = find_all(f"libnvrtc.so.{major}", folders)
        cublas = find_all(f"libcublas.so.{major}", folders)
        if nvrtc and cublas:
            all_nccl = find_all("libnccl.so.2", folders)
            nccl = next((file for file in all_nccl if nccl_major(file) in (major, None)), None)
            return Libraries(driver, nvrtc[0], cublas[0], nccl)
    raise Failed(
        f"the driver supports CUDA {driver_major}, and there are no NVRTC and cuBLAS of one major "
        f"version from 12 up to that in {join(folders)}; put their folders on LD_LIBRARY_PATH"
    )


def nccl_major(file: Path) -> int | None:
    """The version of CUDA that an NCCL was built for, which its file's name does not tell."""
    if file.stat().st_size == 0:
        return None
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
        found = re.search(rb"NCCL version [\d.]+\+cuda(\d+)", data)
        return int(found[1]) if found else None


def join(folders: Iterable[Path]) -> str:
    return ":".join(map(str, folders))
