find_package(rapidcheck REQUIRED)
bitmill_test(ops USES devices selftest LINKS rapidcheck)
