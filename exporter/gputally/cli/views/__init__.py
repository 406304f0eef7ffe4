"""What `top`, `explain` and `demo` show: snapshots become rows, and rows lines on a terminal."""
