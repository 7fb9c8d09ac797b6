"""Filling in the templates of the HTML pages. Each page is one file that loads nothing else."""


def render(template: str, /, **values: object) -> str:
    """The page that a file in `templates/` gives for these values, all of which are escaped."""
    import jinja2  # here, so that a command that writes no page does not wait for the import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshctl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values)
