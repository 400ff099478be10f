"""What each command does, in the module or folder of its name: a request in, a report out."""
