"""A Plotly figure that writes itself as a page, from `page.html`, `page.css` and `page.js`."""

import html
import os
import webbrowser
from pathlib import Path
from string import Template
from typing import Any

import plotly.graph_objects as go
import plotly.io

_CONFIG = {"displayModeBar": True, "displaylogo": False, "doubleClick": "reset", "showTips": False}
_FRAME = '<iframe title="Map" style="width: 100%; height: 760px; border: 0" srcdoc="{}"></iframe>'


class MapFigure(go.Figure):
    """A Plotly scatter plot of an embedding that renders as an interactive HTML page."""

    _ipython_display_ = None  # so that a notebook asks `_repr_mimebundle_`

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, str]:
        return {"text/html": self.to_html(full_html=False)}

    def to_html(self, config: Any = None, *, full_html: bool = True, **options: Any) -> str:
        """Return the plot as an HTML page, or an iframe if not `full_html`."""
        if options.get("include_plotlyjs") == "directory":
            raise ValueError("The page is one file. Give `include_plotlyjs` the script's path.")
        figure, folder = self.to_dict(), Path(__file__).parent
        title = figure["layout"].pop("title", {}).get("text", "Map")
        figure["data"][0].pop("hovertext", None)  # the page has its own details, and its own size
        layout = {k: v for k, v in figure["layout"].items() if k not in ("width", "height")}
        figure["layout"] = layout | {"hovermode": False, "margin": {"t": 0, "b": 0, "l": 0, "r": 0}}
        options |= {"config": _CONFIG | (config or {}), "full_html": False, "validate": False}
        page = Template((folder / "page.html").read_text("utf-8")).substitute(
            title=html.escape(title),
            style=(folder / "page.css").read_text("utf-8"),
            plot=plotly.io.to_html(figure, **options),
            script=(folder / "page.js").read_text("utf-8"),
        )
        return page if full_html else _FRAME.format(html.escape(page))

    def write_html(self, file: Any, *args: Any, auto_open: bool = False, **options: Any) -> None:
        """Write the plot's HTML page to a path or text file. Other arguments go to `to_html`."""
        if isinstance(file, str | os.PathLike):
            Path(file).write_text(self.to_html(*args, **options), "utf-8")
            if auto_open:
                webbrowser.open(Path(file).absolute().as_uri())
        else:
            file.write(self.to_html(*args, **options))
