"""Generates the tables of docs/settings.md from the fields of `Settings`.

After changing a field, run `python -m tests.support.settings_docs` to update the page.
"""

import re
from pathlib import Path

from oneshot.engine.settings import SETTING_SPECS, SettingGroup, Settings, get_setting_choices

SETTINGS_PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
GENERATED_TABLE = re.compile(r"(<!-- settings: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_default(name):
    if SETTING_SPECS[name].derived_default is not None:
        return SETTING_SPECS[name].derived_default
    value = getattr(Settings(), name)
    if value is None or value == {}:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    return f"`{value}`" if isinstance(value, str) else f"{value:g}"


def format_valid_values(name):
    spec = SETTING_SPECS[name]
    if spec.valid_range is not None:
        suffix = "" if spec.multiple_of is None else f", a multiple of {spec.multiple_of}"
        return f"{spec.valid_range}{suffix}"
    choices = get_setting_choices(name)
    return ", ".join(f"`{choice}`" if isinstance(choice, str) else str(choice).lower() for choice in choices)


def format_table(group):
    rows = ["| Setting | Default | Values | Meaning |", "|---|---|---|---|"]
    for name, spec in SETTING_SPECS.items():
        if spec.group is group:
            label = f"`{name}`" if spec.flag is None else f"`{name}` (`{spec.flag}`)"
            rows.append(
                f"| {label} | {format_default(name)} | {format_valid_values(name)} | {spec.description} |"
            )
    return "\n".join(rows) + "\n"


def update_tables(page):
    """Returns the text `page` with the table between each pair of markers regenerated."""
    return GENERATED_TABLE.sub(lambda match: match[1] + format_table(SettingGroup[match[2]]) + match[3], page)


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(update_tables(SETTINGS_PAGE.read_text(encoding="utf-8")), encoding="utf-8")
