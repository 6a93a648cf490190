"""A Griffe extension that fits the package's docstrings to the site's Markdown."""

import re
from itertools import takewhile
from pathlib import Path

import griffe

FIELD = re.compile(r"^:param (\w+):.*(?:\n {4}.*)*", re.M)


def as_markdown(text):
    """Convert Sphinx's roles, literal blocks and doctests, and link the manual's pages."""
    prose, prompt, example = text.partition(">>>")
    if prompt:  # the example goes before the fields, of which it would otherwise be read as a part
        prose, *fields = re.split(r"^(?=:param|:[ic]var)", prose, maxsplit=1, flags=re.M)
        text = "\n\n".join([prose.rstrip(), f"```pycon\n>>>{example}\n```", *fields])
    text = re.sub(r":(?:class|func|meth|attr|mod):`\.?([^`]+)`", r"`\1`", text)
    text = re.sub(r"``docs/([\w-]+)\.md``", page_link, text)
    return text.replace("::\n", ":\n")


def page_link(match):
    """Return a link to a page of the manual, under that page's own title."""
    title = Path(__file__).with_name(f"{match[1]}.md").read_text().splitlines()[0]
    return f"[{title.removeprefix('# ')}](../{match[1]}.md)"


def inherit_arguments(plugin):
    """Add the arguments that a plugin passes on to its base classes, such as ``memory_size``."""
    family = [plugin, *takewhile(lambda base: base.name != "MethodPlugin", plugin.mro())]
    constructors = [cls["__init__"] for cls in family if "__init__" in cls.members]
    if plugin.name == "MethodPlugin" or not constructors:
        return
    arguments = {}
    for constructor in constructors:
        for argument in constructor.parameters:
            arguments.setdefault(argument.name, argument)
    in_order = sorted(arguments.values(), key=lambda a: a.kind is griffe.ParameterKind.var_keyword)
    plugin.set_member(
        "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*in_order))
    )
    fields = {}
    for cls in family:
        for field in FIELD.finditer(cls.docstring.value if cls.docstring else ""):
            fields.setdefault(field[1], field[0])
    prose, prompt, example = FIELD.sub("", plugin.docstring.value).partition(">>>")
    plugin.docstring.value = "\n".join([prose.rstrip(), "", *fields.values(), "", prompt + example])


class SiteDocstrings(griffe.Extension):
    """Rewrites every docstring once the package has been read."""

    def on_object(self, *, obj, **_):
        """Convert the docstring of one module, class, function or attribute."""
        if obj.is_class and obj.docstring and obj.name.endswith("Plugin"):
            inherit_arguments(obj)
        if obj.docstring:
            obj.docstring.value = as_markdown(obj.docstring.value)
