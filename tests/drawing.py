"""Reading back what a figure holds."""

import io

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver


def canvas():
    return Figure(figsize=(9, 8), layout="constrained")


def drawn(axes, label):
    (line,) = [line for line in axes.lines if label in (line.get_label(), line.get_gid())]
    return line.get_xydata().T


def dots(axes):
    (line,) = [line for line in axes.lines if line.get_marker() == "o"]
    return line.get_xydata().T


def arrows(axes):
    (quiver,) = [artist for artist in axes.collections if isinstance(artist, Quiver)]
    return np.array([quiver.X, quiver.Y]), np.array([quiver.U, quiver.V])


def texts(labels):
    return [label.get_text() for label in labels]


def svg(figure):
    file = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return file.getvalue()
