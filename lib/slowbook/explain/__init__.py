"""Turn timed trials into results, caveats, conclusions and figures."""
