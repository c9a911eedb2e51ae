"""Small plugin packages, installed as pip would install them, without the network."""

import base64
import hashlib
import sys
import textwrap


def install(monkeypatch, folder, name, code, entry_points, version="1.0", data=None):
    """Put the package `name` with its metadata into `folder`, and that on the search path.

    `entry_points` maps each name to its target. `data` is the text of a file within the package.
    """
    info = f"{name}-{version}.dist-info"
    lines = [f"{key} = {target}" for key, target in entry_points.items()]
    files = {
        f"{name}/__init__.py": textwrap.dedent(code),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/entry_points.txt": "\n".join(["[lm_eval_uspace.scores]", *lines]),
    }
    if data:
        files[f"{name}/weights.txt"] = data
    record = []
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
        checksum = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
        record.append(f"{path},sha256={checksum.rstrip('=')},{len(text)}")
    (folder / info / "RECORD").write_text("\n".join(record))
    monkeypatch.syspath_prepend(folder)
    sys.modules.pop(name, None)


def uninstall(folder):
    """Take the packages in `folder` off the search path."""
    sys.path[:] = [path for path in sys.path if path != str(folder)]
