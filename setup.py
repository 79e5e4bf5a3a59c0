"""Installs `safe_modules_run.pth` beside the package, which pyproject.toml cannot say. The metadata is there."""

from setuptools import setup

# isort: split
from distutils.command.install_data import install_data  # setuptools provides it, once it is imported.


class InstallBesideThePackage(install_data):
    """Unlike a file that `build_py` copies, this one also reaches an editable install."""

    def finalize_options(self):
        self.install_dir = self.get_finalized_command("install").install_lib
        super().finalize_options()


setup(data_files=[("", ["src/safe_modules_run.pth"])], cmdclass={"install_data": InstallBesideThePackage})
