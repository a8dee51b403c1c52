"""Reading a trial's output must not wake slowbook for each line, nor hold the trial up."""

import os
import sys

import pytest

from slowbook.measure.output import PIPE_BYTES, OutputPipe


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enlarges a pipe")
@pytest.mark.parametrize("size, is_waited_on", [(80, False), (PIPE_BYTES // 2, True)])
def test_the_pipe_is_waited_on_only_for_a_job_that_could_fill_it(size, is_waited_on):
    output = OutputPipe()
    for data in (b"a" * size, b"b"):
        os.write(output.write_end, data)
        output.read()
    assert output.data == b"a" * size + b"b"
    assert output.could_fill_up == is_waited_on
    os.close(output.write_end)
    output.read()
    assert not output.could_fill_up
    os.close(output.read_end)
