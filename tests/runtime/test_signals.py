import signal

import pytest

from oneshot.runtime.signals import Terminated, defer_signals, raise_on_termination


def test_raise_on_termination_raises_and_restores_default_action():
    with pytest.raises(Terminated) as error_info, raise_on_termination():
        signal.raise_signal(signal.SIGTERM)
    assert error_info.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_defer_signals_defers_repeated_sigterm_to_end_of_block():
    pending_signals = []
    with pytest.raises(Terminated), defer_signals() as get_pending_signal:
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            pending_signals.append(get_pending_signal())
    assert pending_signals == [signal.SIGTERM] * 2


def test_defer_signals_raises_second_sigint_immediately():
    pending_signals = []
    with pytest.raises(KeyboardInterrupt), defer_signals() as get_pending_signal:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            pending_signals.append(get_pending_signal())
    assert pending_signals == [signal.SIGINT]


def test_handler_of_calling_program_is_kept():
    received_signals = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))
    try:
        with raise_on_termination(), defer_signals() as get_pending_signal:
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received_signals == [signal.SIGTERM]
    assert get_pending_signal() == 0
