"""Which cells get a greedy check of their own."""

from forkctl.measure.execute import lanes, schedule


def checked(folder):
    """The cells whose server was started, and those that have an output."""
    schedule.measure(folder, [lanes.Lane()])
    schedule.check_outputs(folder, lanes.Lane())
    started = sorted(log.stem.removeprefix("output-") for log in folder.path.glob("logs/output-*.log"))
    return started, sorted(output.cell for output in folder.read().outputs.values())


def test_cells_that_differ_only_in_their_length_share_a_check(faulty_run):
    folder = faulty_run(env={"MS": [1, 2]}, generate=[8, 16], check_output="yes")
    assert checked(folder) == (["c1", "c2"], ["c1", "c2", "c3", "c4"])


def test_another_depth_and_an_identical_cell_have_their_own(faulty_run):
    folder = faulty_run(env={"MS": [1, 1]}, depth=[0, 300], check_output="yes")
    assert checked(folder) == (["c1", "c2", "c3", "c4"],) * 2
