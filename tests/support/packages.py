"""Installs throw-away packages the way pip would, by a .dist-info folder on `sys.path`."""

import subprocess
import sys
import textwrap
from pathlib import Path


def install_package(monkeypatch, folder, name, entry_points, files=None):
    """`entry_points` is {"reward": {"wer": "module:function"}}; `files` maps paths to text."""
    root = folder / f"site-{name}"
    sections = (
        f"[omni_rl.{group}]\n" + "".join(f"{key} = {target}\n" for key, target in entries.items())
        for group, entries in entry_points.items()
    )
    info = f"{name.replace('-', '_')}-1.0.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/entry_points.txt": "\n".join(sections),
    }
    write_files(root, metadata | (files or {}))
    monkeypatch.syspath_prepend(root)
    return root


def write_files(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")


def install_examples(folder):
    """Installs the packages in plugins/ into `folder` alone."""
    examples = Path(__file__).parents[2].glob("plugins/omni-rl-*")
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *examples], check=True)
    return folder
