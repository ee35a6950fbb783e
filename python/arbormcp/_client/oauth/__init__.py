"""Getting and keeping the tokens that a protected server asks for."""
