"""A base class for stages whose weights are identified by content instead of by location."""

import hashlib
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from cellflow.stages import CellflowError, Stage


class PinnedStage(Stage):
    """Runs and trained models record `digest`, and reject different weights of the same name."""

    locations: ClassVar[tuple[str, ...]] = ("model",)

    model: str
    digest: str = Field("", pattern="^([0-9a-f]{64})?$")
    """The SHA-256 of the model's files. Left empty, it is filled in before the work starts."""

    @abstractmethod
    def list_files(self) -> list[Path]:
        """Return every file that determines the network's output, downloading it if necessary."""

    def fetch(self) -> None:
        self.list_files()

    def pins(self) -> dict[str, str]:
        """Record the digest, and an absolute path, since workers have another working directory."""
        model = str(self.path.absolute()) if self.path else self.model
        return {"model": model, "digest": self.verify_digest()}

    @property
    def path(self) -> Path | None:
        """The model's file or directory, or None if it is given by name."""
        path = Path(self.model).expanduser()
        if path.is_absolute() and not path.exists():
            raise CellflowError(f"{path} does not exist; set model to where it is now")
        return path if self.model and path.exists() else None

    def verify_digest(self) -> str:
        total = hashlib.sha256()
        for path in self.list_files():
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        if self.digest and self.digest != total.hexdigest():
            raise CellflowError(
                f"the files of {self.model} do not match the recorded digest {self.digest[:12]}; "
                "set model to a copy of the original files, or train again"
            )
        return total.hexdigest()
