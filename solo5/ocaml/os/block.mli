(** A Solo5 block device. As in MirageOS, a request holds up every thread until it is done. *)

include Device.BLOCK

(** Takes the device's name in the manifest. *)
val connect : string -> t
