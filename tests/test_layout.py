"""The order of imports that docs/design.md describes."""

import ast
from pathlib import Path

import lm_eval_uspace

PACKAGE = Path(lm_eval_uspace.__file__).parent
# Each part may import only itself and those before it.
ORDER = [
    "errors", "internals", "console", "child", "files", "streams", "provenance", "progress",
    "stats", "tables", "grading", "questions", "traces", "scores", "report.words",
    "report.glossary",
    "report.csv_text", "report.read", "report.numbers", "report.content", "report.write", "gate",
    "calibration", "models", "server", "lens", "engine", "backends", "folders", "reuse", "filling",
    "asking", "reply", "recorder", "outside", "baselines", "harness", "commands", "cli",
]  # fmt: skip
MODEL_LIBRARIES = {"torch", "transformers", "lm_eval", "accelerate"}


def imports_by_module():
    for path in PACKAGE.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        if names and path != PACKAGE / "__init__.py":
            yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), names


def rank(module):
    (place,) = [i for i, part in enumerate(ORDER) if f"{module}.".startswith(f"{part}.")]
    return place


def test_no_part_imports_a_later_one():
    prefix = "lm_eval_uspace."
    upward = [
        (module, name)
        for module, names in imports_by_module()
        for name in names
        if name.startswith(prefix) and rank(name.removeprefix(prefix)) > rank(module)
    ]
    assert not upward


def test_the_report_and_the_scheduler_need_no_model_library():
    for module, names in imports_by_module():
        if rank(module) < rank("models") or module in ("engine.scheduler", "engine.job"):
            assert not MODEL_LIBRARIES & {name.partition(".")[0] for name in names}, module
