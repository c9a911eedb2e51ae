"""Ships the .pth file through which lm-eval finds the plugin. All else is in setup.cfg."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP = "_lm_eval_uspace_startup"


class BuildWithStartupHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable install ships nothing of build_lib, only what lies in the wheel's root.
        editable_root = self.get_finalized_command("install").install_lib
        root = Path(editable_root if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        shutil.copyfile("lm_eval_uspace/harness/startup.py", root / f"{STARTUP}.py")
        (root / "lm_eval_uspace.pth").write_text(f"import {STARTUP}; {STARTUP}.watch()\n")


setup(cmdclass={"build_py": BuildWithStartupHook})
