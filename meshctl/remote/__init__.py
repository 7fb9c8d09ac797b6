"""The requests that agents and supervisors answer, and the handles that send them."""
