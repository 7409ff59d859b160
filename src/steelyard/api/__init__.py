"""Commands, derived from the public functions, in the form that the command line and task files share."""
