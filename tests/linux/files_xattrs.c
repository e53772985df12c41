/* Extended attributes. */
#include "files.h"

#include <sys/xattr.h>

int main(void)
{
    char bytes[100];
    int fd = file_with("tagged", "");
    SHOW(fsetxattr(fd, "user.colour", "red", 3, XATTR_REPLACE));
    SHOW(setxattr("tagged", "user.colour", "green", 5, XATTR_CREATE));
    SHOW(setxattr("tagged", "user.colour", "blue", 4, XATTR_CREATE));
    SHOW(setxattr("tagged", "other.colour", "blue", 4, 0));
    SHOW(getxattr("tagged", "user.colour", NULL, 0));
    SHOW(getxattr("tagged", "user.colour", bytes, 2));
    show_bytes("value", bytes, fgetxattr(fd, "user.colour", bytes, sizeof bytes));
    SHOW(memmem(bytes, flistxattr(fd, bytes, sizeof bytes), "user.colour", 12) != NULL);
    SHOW(removexattr("tagged", "user.colour"));
    SHOW(removexattr("tagged", "user.colour"));
    SHOW(getxattr("tagged", "", bytes, sizeof bytes));
    return 0;
}
