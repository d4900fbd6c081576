"""Writes frames to a GIF or an MP4 file."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.system import files


class Video:
    """The file appears when the `with` block ends without an error."""

    def __init__(self, path: Path) -> None:
        self._path = files.output_path(path, ".gif", ".mp4")
        self._is_gif = path.suffix.lower() == ".gif"
        self._imageio = checks.extra("imageio.v2", "imageio imageio-ffmpeg pygame-ce")
        if not self._is_gif:
            checks.extra("imageio_ffmpeg", "imageio-ffmpeg")
        self._writer: Any = None
        self.frames = 0

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory()
        self._partial = Path(self._scratch.name, f"video{self._path.suffix.lower()}")
        return self

    def add(self, frame: ArrayLike, fps: float) -> None:
        if np.ndim(frame) != 3:
            raise UsageError(
                f"With render_mode='rgb_array' the env must draw an image, but gave {frame!r:.80}"
            )
        if self._writer is None:
            # Viewers slow down GIF frames shorter than 20 ms. H.264 needs an even width and height.
            options = (
                {"duration": max(20, 1000 / fps), "loop": 0}
                if self._is_gif
                else {"fps": fps, "macro_block_size": 2}
            )
            self._writer = self._imageio.get_writer(self._partial, **options)
        self._writer.append_data(np.array(frame))
        self.frames += 1

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._scratch:
            if self._writer is not None:
                self._writer.close()
                if error_type is None:
                    shutil.move(self._partial, self._path)
