"""A planted 2% on a step of about 10 ms, 20 times, through the whole command with its defaults."""

import harness


def measure(number: int) -> harness.Row:
    return harness.command(harness.target("counted"), "--vary", "repeats=50,51")


if __name__ == "__main__":
    rows = harness.record("two_percent", [{"number": number} for number in range(20)], measure)
    print(f"Step: {1000 * rows.baseline_seconds.median():.1f} ms")
    print(f"Called slower: {(rows.verdict == 'slower').sum()} of {len(rows)}")
    print(f"Median time of the command: {rows.seconds.median():.1f} s")
    print(f"The same, less measuring: {(rows.seconds - rows.measuring_seconds).median():.1f} s")
