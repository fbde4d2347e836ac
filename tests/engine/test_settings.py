import pytest

from oneshot import OneshotError, Settings
from oneshot.engine.settings import Range, get_setting_choices


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"widht": 3}, "Did you mean width"),
        ({"width": 2.5}, "width must be an integer, got 2.5"),
        ({"width": True}, "width must be an integer, got True"),
        ({"width": None}, "width must be an integer, got None"),
        ({"width": 0}, "width must be from 1 to 1,024, got 0"),
        ({"votes": 1}, "votes must be true or false, got 1"),
        ({"model": 3}, "model must be a string, got 3"),
        ({"minutes": float("nan")}, "minutes must"),
        ({"node_ratio": 1.5}, r"node_ratio \(--rv\) must be above 0 and at most 1, got 1.5"),
        ({"max_nodes": 0}, "must be at least 1, got 0"),
        ({"restart": 1}, "restart must be at least 0.001 and below 1"),
        ({"embedding_width": 3}, "embedding_width must be a multiple of 2, got 3"),
        ({"solver": "exact"}, "solver must be one of auto, .* got 'exact'"),
        ({"minutes": 1, "steps": 1}, "not both"),
        ({"relation_ratios": [1]}, "relation_ratios must map"),
        ({"relation_ratios": {"r": {"middle": [1, 1]}}}, "relation_ratios must map .* for 'r'"),
        ({"relation_ratios": {"r": {"head": [1]}}}, "relation_ratios must map .* for 'r'"),
        ({"relation_ratios": {"r": {"head": [1, 2]}}}, "at most 1"),
        ({"tried": {"layers": 3}}, "tried must map"),
        ({"tried": {"layers": [1.5]}}, "layers must be an integer"),
    ],
)
def test_with_overrides_rejects_invalid_value(overrides, message):
    with pytest.raises(OneshotError, match=message):
        Settings().with_overrides(overrides)


@pytest.mark.parametrize("arguments", [{"layers": 0}, {"generator_width": 6}, {"message": "none"}])
def test_constructor_rejects_invalid_value(arguments):
    (name,) = arguments
    with pytest.raises(OneshotError, match=f"{name} must be"):
        Settings(**arguments)


def test_with_overrides_resets_superseded_settings():
    settings = Settings(steps=5, max_hours=1, relation_ratios={"r": {"tail": [0.5, 1.0]}})
    assert settings.with_overrides({"seed": 1}).relation_ratios == settings.relation_ratios
    updated = settings.with_overrides({"max_nodes": 10, "minutes": 2})
    assert (updated.node_ratio, updated.relation_ratios) == (None, {})
    assert (updated.steps, updated.max_hours, updated.time_limit) == (None, None, 2)


def test_range_respects_excluded_bounds():
    assert [value in Range(0, 1) for value in (0, 1, float("nan"))] == [True, True, False]
    assert [value in Range(0, 1, exclude_minimum=True) for value in (0, 1)] == [False, True]
    assert [value in Range(0, 1, exclude_maximum=True) for value in (0, 1)] == [True, False]


def test_get_setting_choices_lists_categorical_values():
    assert get_setting_choices("aggregation") == ("sum", "mean", "max")
    assert get_setting_choices("concat") == (False, True)
    assert get_setting_choices("max_nodes") == ()
