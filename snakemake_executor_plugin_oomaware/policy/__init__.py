"""Pure decisions: evidence to cause, cause to next request, history to first request."""
