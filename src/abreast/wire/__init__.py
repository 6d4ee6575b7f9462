"""What travels over HTTP, translated to and from Requests and Chunks at the edge."""
