"""Run the `uspace` command as `python -m lm_eval_uspace.cli`."""

import sys

from lm_eval_uspace.cli import main

sys.exit(main())
