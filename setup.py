"""Copies `experiments/` into a built package. The rest of the build is in `pyproject.toml`.

Mapping that folder there would make setuptools install an editable clone through an import hook.
A hook loses to any folder called `tformer` beside a script, such as the clone itself.
"""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithExperiments(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("experiments", f"{self.build_lib}/tformer/experiments")


setup(cmdclass={"build_py": BuildWithExperiments})
