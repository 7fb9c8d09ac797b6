"""Views, for the terminal and as HTML, of checks, statuses and journals."""
