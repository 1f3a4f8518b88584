"""Finding NVIDIA's libraries, in made-up hosts and in the real wheels."""

import os
import subprocess
import sys
from pathlib import Path

from kit_case import KitCase

from kit import libraries, paths
from kit.job import Failed

# Exits with 0 if the NVRTC that Inferrum would load can compile, and NCCL opens by Inferrum's name.
# Like Inferrum it turns off NVRTC's cache, which needs more of the driver than the emulator has.
USE_LIBRARIES = """
import ctypes
ctypes.CDLL("libnccl.so").ncclGetVersion
nvrtc, program = ctypes.CDLL("libnvrtc.so"), ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void k() {}", b"k.cu", 0, None, None)
raise SystemExit(nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--no-cache")))
"""


class MadeUpHosts(KitCase):
    def install(self, folder: str, *names: str, contents: str = "") -> Path:
        (self.folder / folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            (self.folder / folder / name).write_text(contents)
        return self.folder / folder

    def choose(
        self, driver_major: int, ldconfig: str = "", **variables: str
    ) -> libraries.Libraries:
        folders = libraries.search_path(variables, [str(self.folder / "site")], ldconfig)
        folders = [folder for folder in folders if folder.is_relative_to(self.folder)]
        return libraries.choose(folders, libraries.find_driver(folders), driver_major)

    def test_the_newest_version_that_the_driver_supports_is_taken_whole(self) -> None:
        driver = self.install("driver", "libcuda.so.1")
        ldconfig = f"\tlibcuda.so.1 (libc6,x86-64) => {driver}/libcuda.so.1\n"
        wheels = self.install("site/nvidia/cu13/lib", "libnvrtc.so.13", "libcublas.so.13")
        nccl = self.install(
            "site/nvidia/nccl/lib", "libnccl.so.2", contents="NCCL version 2.2+cuda13.0"
        )
        toolkit = self.install("cuda/lib64", "libnvrtc.so.12", "libcublas.so.12")

        new = self.choose(13, ldconfig, CUDA_HOME=str(toolkit.parent))
        self.assertEqual(
            [new.driver.parent, new.nvrtc.parent, new.cublas.parent], [driver, wheels, wheels]
        )
        self.assertEqual(new.nccl, nccl / "libnccl.so.2")
        old = self.choose(12, ldconfig, CUDA_HOME=str(toolkit.parent))
        self.assertEqual([old.nvrtc.parent, old.cublas.parent, old.nccl], [toolkit, toolkit, None])

    def test_major_versions_are_never_mixed(self) -> None:
        folder = self.install("lib", "libcuda.so.1", "libnvrtc.so.13", "libcublas.so.12")
        with self.assertRaisesRegex(Failed, "of one major version"):
            self.choose(13, LD_LIBRARY_PATH=str(folder))

    def test_stubs_are_neither_taken_nor_left_on_the_path(self) -> None:
        stubs = self.install("cuda/lib64/stubs", "libcuda.so.1")
        linked = self.install("linked")
        (linked / "libcuda.so.1").symlink_to(stubs / "libcuda.so.1")
        path = f"{stubs}:{linked}"
        with self.assertRaisesRegex(Failed, "no NVIDIA driver"):
            self.choose(13, LD_LIBRARY_PATH=path)
        self.assertEqual(libraries.loader_path({"LD_LIBRARY_PATH": path}), [linked])


class RealWheels(KitCase):
    """CUDA 12's NVRTC, cuBLAS and NCCL, and CUDA 13's NVRTC. Only the driver is the emulator's."""

    wheels = os.environ["NVIDIA_WHEELS"].splitlines()

    def test_inferrum_loads_the_one_complete_version(self) -> None:
        driver = self.folder / "driver"
        driver.mkdir()
        (driver / "libcuda.so.1").symlink_to(paths.EMULATOR / "libcuda.so.1")
        report = self.run_kit(
            "check",
            "--only=host",
            PYTHON=os.environ["BARE_PYTHON"],
            PYTHONPATH=":".join(self.wheels),
            LD_LIBRARY_PATH=str(driver),
            CUDA_EMULATOR_DRIVER_VERSION="12090",
        )
        self.assertTrue(report["passed"], report["failed"])
        host = self.results()["host"]
        self.assertEqual(
            [host["gpu"][name]["version"] for name in ("nvrtc", "cublas")], ["12.9"] * 2
        )
        for name in ("nvrtc", "cublas", "nccl"):
            self.assertTrue(host["libraries"][name].startswith(tuple(self.wheels)), name)

    def test_each_nvrtc_compiles_and_nccl_has_its_name(self) -> None:
        folders = libraries.search_path({}, self.wheels, "")
        folders = [folder for folder in folders if str(folder).startswith(tuple(self.wheels))]
        found = libraries.choose(folders, paths.EMULATOR / "libcuda.so.1", 13)
        assert found.nccl
        self.assertEqual(
            (found.nvrtc.name, libraries.nccl_major(found.nccl)), ("libnvrtc.so.12", 12)
        )
        for nvrtc in (found.nvrtc, *libraries.find_all("libnvrtc.so.13", folders)):
            chosen = libraries.Libraries(found.driver, nvrtc, found.cublas, found.nccl)
            path = libraries.join(chosen.link(self.folder / nvrtc.name))
            environment = {"LD_LIBRARY_PATH": path}
            subprocess.run([sys.executable, "-c", USE_LIBRARIES], env=environment, check=True)
