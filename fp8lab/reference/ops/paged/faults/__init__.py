"""The mistakes that paging and split-KV add to those of attention."""
