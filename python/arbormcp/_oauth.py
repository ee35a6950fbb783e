class OAuth:
    pass
