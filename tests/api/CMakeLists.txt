# Through libbitmill.so and the public headers alone. fmt is for the precompiled header.
bitmill_test(api USES shared LINKS fmt::fmt Threads::Threads)
