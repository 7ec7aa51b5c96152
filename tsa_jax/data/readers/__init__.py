"""One reader for each layout. `layouts.read` picks among them."""
