"""A figure that Jupyter can show. This module imports matplotlib, so import it only when it is needed."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Jupyter shows a plain `Figure` only once pyplot is in use, and shows pyplot's own figures twice."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
