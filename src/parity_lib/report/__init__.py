"""From a result to a report: the running notebook, its general figures and tables, and its folder."""
