from fedpate.cli.terminal import LOG_SECONDS, Terminal


def test_piped_work_logs_a_line_now_and_then_and_short_work_none(capsys):
    seconds = iter(LOG_SECONDS * each for each in (0, 0.5, 1.5, 2, 3))
    observer = Terminal(clock=lambda: next(seconds))
    comparing, voting = observer.progress("Comparing"), observer.progress("Votes")
    comparing(1, 2000)
    assert capsys.readouterr().err == ""
    comparing(2, 2000)
    voting(1, 5)
    voting(2, 5)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert shown.err.splitlines() == [
        "Comparing: 2 of 2,000 done, after 0:00:30.",
        "Votes: 2 of 5 done, after 0:01:00.",
    ]
