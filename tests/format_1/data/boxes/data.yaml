names: [square, disc]
