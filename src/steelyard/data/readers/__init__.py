"""File readers. `dispatch` detects each file's format and opens it as a `FileSource`; `table` concatenates them."""
