"""Follows the Dockerfile without a container engine: each stage's /opt/nanoserve is a folder.

Steps that change the system itself, with apt-get or useradd, are passed over.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.local import ROOT

_HOME = "/opt/nanoserve"


@dataclass
class Image:
    folder: Path
    settings: dict = field(default_factory=dict)  # the last USER, ENTRYPOINT and so on

    @property
    def env(self):
        own_python = Path(sys.base_prefix, "bin")
        return {"PATH": f"{self.folder}/venv/bin:{own_python}:{os.defpath}:/usr/sbin"}


def stages():
    """By name: the parent, and the instructions."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "FROM":
            parent, _, name = rest.split()
            found[name] = parent, []
        elif verb.isupper():
            found[name][1].append((verb, rest))
    return found


def variables(name):
    """Those that the stage itself sets."""
    settings = (rest.split() for verb, rest in stages()[name][1] if verb == "ENV")
    return dict(pair.split("=", 1) for pairs in settings for pair in pairs)


class Images:
    def __init__(self, folder):
        self._folder, self._built = folder, {}

    def __getitem__(self, name):
        if name not in self._built:
            self._built[name] = self._build(name)
        return self._built[name]

    def _build(self, name):
        (parent, instructions), image = stages()[name], Image(self._folder / name)
        if parent in stages():
            _inherit(self[parent], image)
        image.folder.mkdir(exist_ok=True)
        for verb, rest in instructions:
            if verb == "COPY":
                self._copy(image, *rest.split())
            elif verb != "RUN":
                image.settings[verb] = rest
            elif not rest.startswith(("apt-get", "useradd")):
                script, env = rest.replace(_HOME, str(image.folder)), os.environ | image.env
                options = {"capture_output": True, "text": True, "cwd": image.folder, "env": env}
                result = subprocess.run(["sh", "-c", script], **options)
                assert result.returncode == 0, result.stdout + result.stderr
        return image

    def _copy(self, image, *words):
        *sources, target = words
        if sources[0].startswith("--from="):
            other = self[sources[0].removeprefix("--from=")]
            shutil.copytree(sources[1].replace(_HOME, str(other.folder)), image.folder / target)
        elif sources == ["."]:
            patterns = (ROOT / ".dockerignore").read_text().replace("**/", "").split()
            ignore = shutil.ignore_patterns(*patterns)
            shutil.copytree(ROOT, image.folder / target, symlinks=True, ignore=ignore)
        else:
            for source in sources:
                shutil.copy(ROOT / source, image.folder / target)


def _inherit(parent, image):
    shutil.copytree(parent.folder, image.folder, symlinks=True)
    image.settings |= parent.settings
    for script in (image.folder / "venv/bin").iterdir():  # which name their own Python
        if not script.is_symlink():
            old, new = bytes(parent.folder), bytes(image.folder)
            script.write_bytes(script.read_bytes().replace(old, new))
