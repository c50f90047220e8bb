"""The folder's chat template as Jinja, which ``transformers`` renders in a sandbox."""

from typing import Any

from ..folder import Folder


def chat_template(folder: Folder, stored: str, prefix: str) -> str:
    """The template. ``stored`` is the tokenizer file's, and ``prefix`` the text of its prefix ids."""
    jinja = folder.get("jinja", dict[str, Any]())
    template, variables = jinja.get("chat_template") or stored, jinja.get("context") or {}
    if not isinstance(template, str) or not isinstance(variables, dict):
        raise folder.bad_setting("jinja", "must hold text as 'chat_template' and an object as 'context'")
    if not template:
        return _from_patterns(folder, prefix)
    if (folder.path / (name := folder.name("context_file"))).exists():
        variables = variables | folder.json(name)
    # The repr of a JSON value is a Jinja literal. What the caller passes wins.
    defaults = (
        f"{{% set {key} = {key} if {key} is defined else {value!a} %}}"
        for key, value in variables.items()
        if key.isascii() and key.isidentifier()
    )
    return "".join(defaults) + template


def _from_patterns(folder: Folder, prefix: str) -> str:
    """Older exports have a ``%s`` pattern for each role, or one for a question and its answer's start."""
    by_role = bool(folder.get("user_prompt_template", ""))
    if by_role:
        roles = ("system", "user", "assistant")
        patterns = {role: folder.get(f"{role}_prompt_template", "") or "%s" for role in roles}
    else:
        patterns = {"system": "%s\n", "user": folder.get("prompt_template", "") or "%s", "assistant": "%s"}
    around = {role: list(pattern.partition("%s")[::2]) for role, pattern in patterns.items()}
    bos = folder.get("bos", "")
    opening = bos or ("" if around["user"][0].startswith(prefix) else prefix)
    ending = "" if by_role else "{% if m['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    return (
        f"{{% set around = {around!a} %}}{{{{ {opening!a} }}}}"
        "{% for m in messages %}{% set ends = around.get(m['role'], around['user']) %}"
        f"{{{{ ends[0] + m['content'] + ends[1] }}}}{ending}{{% endfor %}}"
        "{% if add_generation_prompt %}{{ around['assistant'][0] }}{% endif %}"
    )
