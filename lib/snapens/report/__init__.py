"""The report: experiments, claims, tables, plots and text, from scored runs."""
