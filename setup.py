"""Add the start-up hook, through which lm-eval finds the plugin, to the built package.

Everything else about the package is in setup.cfg. Python runs the `import` lines of every .pth
file in site-packages when it starts, and ours installs the hook from harness/startup.py.
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP = "_lm_eval_uspace_startup"
"""The name of a top-level copy of harness/startup.py, which loads without the whole package."""


class BuildWithStartupHook(build_py):
    """The usual build step, which also writes the .pth file and the module that it imports."""

    def run(self) -> None:
        """Build the package, then add the two files at the top level of the wheel."""
        super().run()
        if self.editable_mode:
            # An editable install ships nothing from build_lib, only what lies in the wheel's root.
            root = Path(self.get_finalized_command("install").install_lib)
        else:
            root = Path(self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        shutil.copyfile("lm_eval_uspace/harness/startup.py", root / f"{STARTUP}.py")
        (root / "lm_eval_uspace.pth").write_text(f"import {STARTUP}; {STARTUP}.watch()\n")


setup(cmdclass={"build_py": BuildWithStartupHook})
