"""Installs `safe_modules_run.pth` beside the package, which pyproject.toml cannot say. The metadata is there."""

from setuptools import Distribution, setup

# isort: split
from distutils.command.install_data import install_data  # setuptools provides it, once it is imported.


class InstallBesideThePackage(install_data):
    def finalize_options(self):
        self.install_dir = self.get_finalized_command("install").install_lib
        super().finalize_options()


class WithDataWhenEditable(Distribution):
    has_data = Distribution.has_data_files  # The name by which an editable install asks.


setup(
    data_files=[("", ["src/safe_modules_run.pth"])],
    cmdclass={"install_data": InstallBesideThePackage},
    distclass=WithDataWhenEditable,
)
