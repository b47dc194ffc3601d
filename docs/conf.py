"""The settings of the manual's site: ``sphinx-build -W docs build/site``."""

import tagi_cy

project, release = "tagi_cy", tagi_cy.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints, autodoc_member_order = "none", "bysource"
napoleon_google_docstring = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
